"""Seeded problems from real models, through every interface. It times what nobody has tuned for."""
