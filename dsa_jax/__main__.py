from dsa_jax.cli import main

main()
