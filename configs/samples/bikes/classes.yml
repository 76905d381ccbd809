data:
  classes:
    unlock: the lock does not open, or a ride does not start
    payment: prices, charges and refunds
    damage: a part of the bike is broken
    parking: where to return the bike, or how to end a ride
  other_class: other
  unlabelled_file: messages.csv
