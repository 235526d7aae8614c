"""The layers that models are built from. They declare their weights and their memory."""
