"""`sidestep doctor` and its checks. None of them changes anything."""
