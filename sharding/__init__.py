"""The devices that a model runs on."""
