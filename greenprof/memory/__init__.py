"""The memory of tensors: following it, finding who holds it, planning it and running out of it."""
