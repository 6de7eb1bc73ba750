"""The formats that operands are stored in, as the twins and the plans see them."""
