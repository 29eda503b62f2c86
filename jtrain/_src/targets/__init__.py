"""What the planner knows of each kind of device and of its compiler."""
