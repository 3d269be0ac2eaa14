"""spandrel's private modules. A model that names one is left out if it has gone."""

BLOCKS = "spandrel.architectures.__arch_helpers.block"
ESRGAN = "spandrel.architectures.ESRGAN.__arch.RRDB"
