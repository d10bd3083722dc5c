"""The speed targets, each measured beside its peer by `densevit speed`."""
