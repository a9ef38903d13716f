"""The watchdog, and the reports that name a failed, hung or slow rank."""
