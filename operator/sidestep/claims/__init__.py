"""What is wrong with a DRA ResourceClaim, and its repair."""
