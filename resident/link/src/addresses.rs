//! The table that maps the addresses that ranks know to those in use now.
