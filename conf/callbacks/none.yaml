# Add a callback with +callbacks.NAME._target_=MODULE.CLASS, or in a file of this group.
{}
