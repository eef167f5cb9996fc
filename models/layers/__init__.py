"""The parts that model families are made of.

Each part has a *spec*, which is plain data that a family reads from its config, and a module, which
holds the weights. Modules are called inside `shard_map`, where they see one rank's shard.
"""
