"""The process and its machine: devices, hosts, memory, disk and signals."""
