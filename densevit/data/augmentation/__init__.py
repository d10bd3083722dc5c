"""Training steps that subclass the hosts'. They are apart because importing a host takes a second."""
