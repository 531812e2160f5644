"""The ZeRO engine. It knows no trainer; docs/architecture.md explains how its parts fit."""
