"""Finds DRA ResourceClaims whose reservations or allocation are wrong, reports them, and repairs them."""
