"""Who a process is among the ranks, how ranks meet, and how local ones are started and watched."""
