"""The interactive chat behind `lorakit chat`."""
