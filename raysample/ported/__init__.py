"""Samplers as orders of a plan: their ranks become virtual, and a step joins the batches of all. torch, no Ray."""
