"""Starting and reaching clusters, and running tasks on them. Nothing here knows a method."""
