"""The commands. Only this package and `cli` see Hydra: they build objects from configs, then call them."""
