"""`stp.accelerate`: faster forwards for the modules of existing models."""
