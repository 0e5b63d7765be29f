"""What the page and its HTTP route take."""

MAX_MEGABYTES = 200
MAX_MINUTES = 60
MAX_WINDOWS = 720  # of 5 s, in an hour
USERS_AT_ONCE = 2  # the others wait
KEPT_SECONDS = 3600  # an upload is deleted once it is this old
