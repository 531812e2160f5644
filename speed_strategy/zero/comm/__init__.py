"""Process groups, collectives and the other ways in which ranks talk."""
