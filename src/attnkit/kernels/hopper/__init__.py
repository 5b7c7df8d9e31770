"""The Hopper kernel, in Gluon: a scheduler warp, a loader warp and consumer warpgroups, resident on every SM."""
