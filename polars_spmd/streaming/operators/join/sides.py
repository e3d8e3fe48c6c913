"""The two sides of a join."""

LEFT, RIGHT = 0, 1
SIDE_NAMES = ("left", "right")

# The sides whose rows reach the output only with their values intact, never as padding. Such a
# side can be filtered early, and can stay in place while every rank gets all of the other.
DRIVING_SIDES = {
    "inner": (LEFT, RIGHT),
    "cross": (LEFT, RIGHT),
    "left": (LEFT,),
    "semi": (LEFT,),
    "anti": (LEFT,),
    "right": (RIGHT,),
    "full": (),
}
