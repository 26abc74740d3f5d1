"""What carries a timed operation's data: the values of `timings.fabric`."""

PCIE = "PCIe"  # Between a host and its TPU.
HBM = "HBM"  # A TPU's own memory.
CHIP = "chip"  # Between the two devices of one chip.
ICI = "ICI"  # Between the chips of one slice.
DCN = "DCN"  # Between slices.
RAM = "RAM"  # Within one CPU host.
TCP = "TCP"  # Between CPU hosts.

NEAREST_FIRST = (RAM, CHIP, ICI, DCN, TCP)
