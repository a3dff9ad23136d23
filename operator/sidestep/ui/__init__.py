"""`sidestep ui`: a read-only page over every feature, served on loopback."""
