"""Reports what the nodes offer, what pods request, and how much of the rest a new pod could get."""
