"""What Parley is compared with. All but `plain` need the extra `peers`."""
