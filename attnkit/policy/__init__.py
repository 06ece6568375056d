"""The policy language, over plain facts. Nothing here imports torch."""
