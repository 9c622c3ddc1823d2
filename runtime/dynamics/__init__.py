"""The ASE calculator. Only this package imports ase and vesin."""
