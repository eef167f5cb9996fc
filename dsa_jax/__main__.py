from dsa_jax.entrypoints.cli import main

main()
