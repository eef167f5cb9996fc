"""The mesh of devices, and every collective."""
