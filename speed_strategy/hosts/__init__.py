"""The machines that ranks run on: their cores, their launchers and the network between them."""
