"""Compiled environments that are made from another one."""
