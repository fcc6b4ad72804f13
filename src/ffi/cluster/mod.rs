mod store;

mod mount;

mod watch;

mod worker;

mod router;
