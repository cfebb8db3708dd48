//! Topics, groups and topic consumers, under a clock and power cuts that the test controls.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use futures::future::join_all;
use quire_writer::Limits;
use rand::prelude::*;

use crate::machine::Machine;
use crate::node::{Client, Running, run, seed, tiny_limits, usual_limits};

const SECOND: i64 = 1_000_000;
const LEASE_SECONDS: i64 = 10;
const DELIVERIES: u32 = 3;
const SALES: &str = "DEFINE TOPIC events; DEFINE TABLE sales (id string PRIMARY KEY, total int)";

/// Waits until the query gives these rows.
async fn until(client: &Client, query: &str, expected: &[&str]) {
    let wait = async {
        while client.run(query).await != expected {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    };
    if tokio::time::timeout(Duration::from_secs(60), wait).await.is_err() {
        assert_eq!(client.run(query).await, expected, "{:?}", client.run("INFO FOR TOPIC CONSUMERS").await);
    }
}

/// A group, message by message. Ada sees the offsets that are not multiples of 3.
#[derive(Default)]
struct Model {
    seconds: i64,
    last: u64,
    /// By offset, the delivery and when its lease ends.
    leases: BTreeMap<u64, (u32, i64)>,
    settled: BTreeSet<u64>,
    dead: BTreeSet<u64>,
}

impl Model {
    fn bury(&mut self, offset: u64) {
        self.leases.remove(&offset);
        self.settled.insert(offset);
        self.dead.insert(offset);
    }

    fn read(&mut self, limit: usize, sees: impl Fn(&u64) -> bool) -> Vec<String> {
        for (offset, (delivery, until)) in self.leases.clone() {
            if until <= self.seconds && delivery == DELIVERIES {
                self.bury(offset);
            }
        }
        let is_due = |offset: &u64| self.leases.get(offset).is_none_or(|(_, until)| *until <= self.seconds);
        let open = (1..=self.last).filter(|offset| !self.settled.contains(offset)).filter(is_due);
        let lease = |offset| {
            let delivery = self.leases.get(&offset).map_or(1, |(delivery, _)| delivery + 1);
            (offset, (delivery, self.seconds + LEASE_SECONDS))
        };
        let leased = Vec::from_iter(open.filter(sees).take(limit).map(lease));
        self.leases.extend(leased.iter().copied());
        leased.iter().map(|(offset, (delivery, _))| format!("{offset} {} {offset} {delivery}", offset % 3)).collect()
    }

    fn answer(&mut self, offsets: BTreeSet<u64>, acknowledges: bool) -> usize {
        let held =
            Vec::from_iter(offsets.into_iter().filter_map(|offset| Some((offset, self.leases.remove(&offset)?.0))));
        for (offset, delivery) in &held {
            match (acknowledges, *delivery) {
                (true, _) => drop(self.settled.insert(*offset)),
                (false, DELIVERIES) => self.bury(*offset),
                (false, delivery) => drop(self.leases.insert(*offset, (delivery, self.seconds))),
            }
        }
        held.len()
    }
}

async fn follow_the_model(limits: Limits) {
    let (machine, random, mut model) = (Machine::new(), &mut StdRng::seed_from_u64(seed()), Model::default());
    let mut node = Running::start(&machine, limits).await.unwrap();
    let set_up = format!(
        "DEFINE TOPIC t; DEFINE CONSUMER GROUP 'g' ON TOPIC t LEASE '{LEASE_SECONDS}s' DELIVERIES {DELIVERIES};
        DEFINE CONSUMER GROUP 'other' ON TOPIC t; DEFINE USER ada; GRANT SELECT ON t TO ada;
        DEFINE POLICY most ON t USING (key <> '0')"
    );
    node.connect().run(&set_up).await;
    for _ in 0..500 {
        let (root, is_root) = (node.connect(), random.random_bool(0.5));
        let (client, sees) = (node.connect_as(if is_root { "root" } else { "ada" }), |offset: &u64| {
            is_root || !offset.is_multiple_of(3)
        });
        match random.random_range(0..20) {
            0..3 => {
                let offsets = Vec::from_iter(model.last + 1..=model.last + random.random_range(1..12));
                let rows = Vec::from_iter(offsets.iter().map(|offset| format!("('{}', '{offset}')", offset % 3)));
                let given = root.run(&format!("INSERT INTO t VALUES {} RETURNING _offset", rows.join(", "))).await;
                assert_eq!(given, Vec::from_iter(offsets.iter().map(u64::to_string)));
                model.last += offsets.len() as u64;
            }
            3..9 => {
                let limit = random.random_range(0..8);
                assert_eq!(client.run(&format!("READ FROM t GROUP 'g' LIMIT {limit}")).await, model.read(limit, sees));
            }
            kind @ 9..15 => {
                let leased = Vec::from_iter(model.leases.keys().copied());
                let any = random.random_range(1..model.last + 3);
                let offsets = BTreeSet::from_iter(leased.sample(random, 3).copied().chain([any]));
                let list = Vec::from_iter(offsets.iter().map(u64::to_string)).join(", ");
                let told =
                    client.run(&format!("{}ACK t GROUP 'g' OFFSETS {list}", if kind < 12 { "" } else { "N" })).await;
                let count = model.answer(offsets.into_iter().filter(sees).collect(), kind < 12);
                assert!(told[0].starts_with(&format!("{count} ")), "{list}: {told:?}");
            }
            // No sum of these is a lease's length, so the clock's own microseconds never decide.
            15..17 => {
                let seconds = *[3, 6, 12].choose(random).unwrap();
                model.seconds += seconds;
                machine.state.lock().clock += seconds * SECOND;
            }
            17 => drop(
                root.run("BEGIN; READ FROM t GROUP 'g' LIMIT 5; ROLLBACK; READ FROM t GROUP 'other' LIMIT 1").await,
            ),
            18 => drop(root.run(["FLUSH", "COMPACT"].choose(random).unwrap()).await),
            _ => node = node.crash().await,
        }
        let dead = "SELECT message_offset FROM system.dead_letters WHERE group_name = 'g' ORDER BY 1";
        assert_eq!(node.connect().run(dead).await, Vec::from_iter(model.dead.iter().map(u64::to_string)));
    }
    assert!(model.dead.len() > 5 && model.settled.len() > 2 * model.dead.len(), "{:?}", model.dead);
    node.cut_power().await;
}

#[test]
fn leases_and_deliveries_follow_the_model_in_the_tail() {
    run(follow_the_model(usual_limits()));
}

#[test]
fn leases_and_deliveries_follow_the_model_in_segments() {
    let mut limits = tiny_limits();
    // This also bounds the bytes of one `READ`.
    limits.sizes.group_bytes = 4 << 10;
    run(follow_the_model(limits));
}

#[test]
fn transactions_append_and_acknowledge_side_by_side_and_no_message_goes_to_two_readers() {
    run(async {
        let node = Running::start(&Machine::new(), usual_limits()).await.unwrap();
        let (root, clients) = (node.connect(), [(); 6].map(|()| node.connect()));
        root.run("DEFINE TOPIC t; DEFINE CONSUMER GROUP 'g' ON TOPIC t; DEFINE TABLE done (n int PRIMARY KEY)").await;
        for client in &clients {
            client.run("BEGIN; INSERT INTO t (payload) SELECT value FROM generate_series(1, 10)").await;
        }
        join_all(clients.iter().map(|client| client.run("COMMIT"))).await;
        let work = async |client: &Client| {
            while let [message] = &client.run("READ FROM t GROUP 'g' LIMIT 1").await[..] {
                let offset = message.split(' ').next().unwrap();
                client
                    .run(&format!(
                        "BEGIN; INSERT INTO done VALUES ({offset}); ACK t GROUP 'g' OFFSETS {offset}; COMMIT"
                    ))
                    .await;
            }
        };
        join_all(clients.iter().map(work)).await;
        assert_eq!(root.run("SELECT count(*), min(n), max(n) FROM done").await, ["60 1 60"]);

        // Of two that acknowledge one message only one commits, even once the lease's last trace has been compacted away.
        for upkeep in ["SELECT 1", "COMPACT"] {
            let offset = &root.run("INSERT INTO t (payload) VALUES ('1') RETURNING _offset").await[0];
            let acknowledge = format!("ACK t GROUP 'g' OFFSETS {offset}");
            root.run("READ FROM t GROUP 'g' LIMIT 1").await;
            assert_eq!(clients[0].run(&format!("BEGIN; {acknowledge}")).await, ["1 NULL"]);
            root.run(&format!("{acknowledge}; {upkeep}")).await;
            assert_eq!(clients[0].refusal("COMMIT").await, "40001");
        }
        node.cut_power().await;
    });
}

#[test]
fn retain_hides_messages_on_time_and_frees_their_bytes_on_every_branch() {
    run(async {
        let machine = Machine::new();
        let node = Running::start(&machine, usual_limits()).await.unwrap();
        let (root, pass) = (node.connect(), |seconds: i64| machine.state.lock().clock += seconds * SECOND);
        let is_stored = |text: &str| {
            machine
                .state
                .lock()
                .objects
                .values()
                .any(|bytes| bytes.windows(text.len()).any(|piece| piece == text.as_bytes()))
        };
        root.run(
            "DEFINE TOPIC t RETAIN '1 minute'; DEFINE CONSUMER GROUP 'g' ON TOPIC t DELIVERIES 1;
            INSERT INTO t (payload) VALUES ('\"early\"'), ('\"early\"'); READ FROM t GROUP 'g' LIMIT 2;
            NACK t GROUP 'g' OFFSETS 1; DEFINE BRANCH b",
        )
        .await;
        pass(40);
        let ends = "INSERT INTO t (payload) VALUES ('\"later\"') RETURNING _offset, _valid_to = _valid_from + interval '1 minute'";
        assert_eq!(root.run(ends).await, ["3 true"]);
        root.run("COMPACT").await;
        assert!(is_stored("early"));
        pass(40);
        assert_eq!(root.run("SELECT _offset FROM t").await, ["3"]);
        assert_eq!(root.run("READ FROM t GROUP 'g' LIMIT 9").await, ["3 NULL \"later\" 1"]);
        root.run("WAIT FOR INDEXER; USE BRANCH b; WAIT FOR INDEXER; USE BRANCH main").await;
        assert_eq!(root.run("SELECT _offset FROM t FOR SYSTEM_TIME ALL FOR VALID_TIME ALL").await, ["3"]);
        assert_eq!(root.run("SELECT count(*) FROM system.dead_letters").await, ["0"]);
        assert!(!is_stored("early") && is_stored("later"));
        pass(40);
        root.run("WAIT FOR INDEXER").await;
        assert!(!is_stored("later"));
        let node = node.crash().await;
        assert_eq!(node.connect().run("INSERT INTO t (payload) VALUES ('1') RETURNING _offset").await, ["4"]);
        node.cut_power().await;
    });
}

#[test]
fn messages_that_expire_unread_are_a_dead_letter_unless_they_did_so_before_the_consumer_began() {
    run(async {
        let machine = Machine::new();
        let node = Running::start(&machine, usual_limits()).await.unwrap();
        let (root, pass) = (node.connect(), |seconds: i64| machine.state.lock().clock += seconds * SECOND);
        let send = |id: u32| format!("INSERT INTO t (payload) VALUES ('{{\"id\": {id}}}')");
        root.run(&format!("DEFINE TOPIC t RETAIN '1 minute'; DEFINE TABLE ids (id int PRIMARY KEY); {}", send(1)))
            .await;
        pass(61);
        root.run("DEFINE TOPIC CONSUMER c FROM t GROUP 'g' INTO ids IDENTITY id MAP id AS id ON FAILURE stop").await;
        root.run(&send(2)).await;
        until(&root, "SELECT id FROM ids", &["2"]).await;
        root.run(&format!("ALTER TOPIC CONSUMER c STOP; {}; {}", send(3), send(4))).await;
        pass(61);
        root.run(&format!("{}; READ FROM t GROUP 'g' LIMIT 0; ALTER TOPIC CONSUMER c START", send(5))).await;
        until(&root, "SELECT id FROM ids ORDER BY 1", &["2", "5"]).await;
        let loss = "RETAIN deleted offsets 3 to 4 before they were read";
        assert_eq!(root.run("SELECT error FROM system.dead_letters").await, [loss]);
        let commit: u64 = root.run("SELECT _commit FROM ids WHERE id = 5").await[0].parse().unwrap();
        for (commit, letters) in [(commit - 1, "0"), (commit, "1")] {
            let count = format!("SELECT count(*) FROM system.dead_letters AS OF COMMIT {commit}");
            assert_eq!(root.run(&count).await, [letters]);
        }
        assert!(root.run("INFO FOR TOPIC CONSUMER c").await[0].contains(loss));

        // By hand, 6 is given back and 8 is acknowledged. Then all through 9 expire.
        root.run(&format!("ALTER TOPIC CONSUMER c STOP; {}; READ FROM t GROUP 'g' LIMIT 1", send(6))).await;
        root.run(&format!("NACK t GROUP 'g' OFFSETS 6; {}", send(7))).await;
        pass(61);
        root.run(&format!("{}; READ FROM t GROUP 'g' LIMIT 1; ACK t GROUP 'g' OFFSETS 8; {}", send(8), send(9))).await;
        let given_back = root.run("SELECT error FROM system.dead_letters WHERE message_offset = 6").await;
        assert_eq!(given_back, ["RETAIN deleted it before it was acknowledged"]);
        pass(61);
        root.run("ALTER TOPIC CONSUMER c START").await;
        let losses = [
            "RETAIN deleted offsets 7 to 7 before they were read",
            "RETAIN deleted offsets 9 to 9 before they were read",
        ];
        until(&root, "SELECT error FROM system.dead_letters ORDER BY message_offset", &losses).await;
        node.cut_power().await;
    });
}

#[test]
fn a_lease_runs_from_its_read_and_not_from_the_start_of_its_transaction() {
    run(async {
        let machine = Machine::new();
        let node = Running::start(&machine, usual_limits()).await.unwrap();
        let (root, read) = (node.connect(), "READ FROM t GROUP 'g' LIMIT 1");
        root.run("DEFINE TOPIC t; DEFINE CONSUMER GROUP 'g' ON TOPIC t LEASE '5s'").await;
        root.run("INSERT INTO t (key) VALUES ('a'); BEGIN; SELECT count(*) FROM t").await;
        machine.state.lock().clock += 6 * SECOND;
        assert_eq!(root.run(read).await, ["1 a NULL 1"]);
        assert_eq!(root.run(&format!("COMMIT; {read}")).await, [""; 0]);
        node.cut_power().await;
    });
}

#[test]
fn a_topic_consumer_applies_each_message_once_whenever_the_power_goes() {
    run(async {
        let (random, mut count) = (&mut StdRng::seed_from_u64(seed()), 0);
        let mut node = Running::start(&Machine::new(), tiny_limits()).await.unwrap();
        node.connect().run(SALES).await;
        // The two race for every message of their group.
        for name in ["one", "two"] {
            let into = "INTO sales IDENTITY ref MAP n AS total ON FAILURE quarantine";
            node.connect().run(&format!("DEFINE TOPIC CONSUMER {name} FROM events GROUP 'g' {into}")).await;
        }
        for _ in 0..15 {
            let values = format!("generate_series({count} + 1, {count} + 20)");
            let payload = r#"CASE WHEN value % 10 = 0 THEN '"bad"' ELSE '{"ref": ' || value || ', "n": 1}' END"#;
            node.connect().run(&format!("INSERT INTO events (payload) SELECT {payload} FROM {values}")).await;
            tokio::time::sleep(Duration::from_millis(random.random_range(0..60))).await;
            (node, count) = (node.crash().await, count + 20);
        }
        let root = node.connect();
        until(&root, "SELECT count(*) + (SELECT count(*) FROM system.dead_letters) FROM sales", &["300"]).await;
        let versions = "SELECT count(*), count(*) FILTER (WHERE _source = 'topic:events/' || id)
            FROM sales FOR SYSTEM_TIME ALL FOR VALID_TIME ALL";
        assert_eq!(root.run(versions).await, ["270 270"]);
        assert_eq!(root.run("READ FROM events GROUP 'g' LIMIT 1").await, [""; 0]);
        node.cut_power().await;
    });
}

#[test]
fn a_consumer_passes_labels_on_lowers_none_and_is_held_to_its_definers_rights() {
    run(async {
        let node = Running::start(&Machine::new(), usual_limits()).await.unwrap();
        let root = node.connect();
        root.run(&format!(
            "{SALES}; DEFINE USER ada; DEFINE USER bob TENANT 'north'; GRANT INSERT ON events TO bob;
            GRANT ADMIN ON DATABASE default TO ada; INSERT INTO sales (id, total, _classification) VALUES ('kept', 0, 'secret')"
        ))
        .await;
        let into = "INTO sales IDENTITY ref MAP n AS total, level AS _classification ON FAILURE quarantine";
        node.connect_as("ada").run(&format!("DEFINE TOPIC CONSUMER c FROM events GROUP 'g' {into}")).await;
        let send = async |client: &Client, members: &str, class: &str| {
            client
                .run(&format!("INSERT INTO events (payload, _classification) VALUES ('{{{members}}}', '{class}')"))
                .await
        };
        send(&root, r#""ref": "high", "n": 1, "level": "public""#, "confidential").await;
        send(&root, r#""ref": "kept", "n": 2, "level": "public""#, "public").await;
        send(&node.connect_as("bob"), r#""ref": "bobs", "n": 3"#, "internal").await;
        let rows = "SELECT id, total, _classification, _tenant, _principal FROM sales ORDER BY total";
        until(&root, rows, &["high 1 confidential NULL ada", "kept 2 secret NULL ada", "bobs 3 internal north ada"])
            .await;

        root.run(
            "GRANT ALL ON sales TO ada; GRANT SELECT ON events TO ada; DEFINE POLICY small ON sales USING (total < 10);
            REVOKE ADMIN ON DATABASE default FROM ada",
        )
        .await;
        for members in [r#""ref": "big", "n": 10"#, r#""ref": "kept", "n": 4"#, r#""ref": "fine", "n": 5"#] {
            send(&root, members, "internal").await;
        }
        until(&root, "SELECT id FROM sales WHERE total > 3", &["fine"]).await;
        let letters = root.run("SELECT message_offset, left(error, 7) FROM system.dead_letters ORDER BY 1").await;
        assert_eq!(letters, ["4 [42501]", "5 [42501]"]);

        // A missing grant is no fault of a message's.
        root.run("REVOKE INSERT ON sales FROM ada").await;
        send(&root, r#""ref": "late", "n": 6"#, "internal").await;
        while !root.run("INFO FOR TOPIC CONSUMER c").await[0].contains(r#"{"state":"stopped","applied":4,"#) {
            assert_eq!(root.run("SELECT count(*) FROM system.dead_letters").await, ["2"]);
            assert_eq!(root.run("SELECT count(*) FROM sales").await, ["4"]);
        }
        root.run("GRANT INSERT ON sales TO ada; ALTER TOPIC CONSUMER c START").await;
        until(&root, "SELECT id FROM sales WHERE total > 5", &["late"]).await;
        node.cut_power().await;
    });
}

#[test]
fn a_message_is_never_shown_more_widely_as_a_row_wherever_its_batch_ends() {
    run(async {
        for is_one_batch in [false, true] {
            let node = Running::start(&Machine::new(), usual_limits()).await.unwrap();
            let root = node.connect();
            root.run(&format!(
                "{SALES}; DEFINE USER north TENANT 'n'; DEFINE USER south TENANT 's'; GRANT INSERT ON events TO public;
                INSERT INTO sales (id, total, _classification) VALUES ('open', 0, 'public'), ('shared', 0, 'internal')"
            ))
            .await;
            let define = "DEFINE TOPIC CONSUMER c FROM events GROUP 'g' INTO sales IDENTITY ref MAP n AS total ON FAILURE quarantine";
            let done = async |count: usize| {
                until(&root, "SELECT max(total) FROM sales", &[&count.to_string()]).await;
            };
            if !is_one_batch {
                root.run(define).await;
            }
            let messages = [
                ("root", "open", "internal"),
                ("root", "high", "secret"),
                ("root", "high", "public"),
                ("north", "own", "internal"),
                ("south", "own", "internal"),
                ("north", "shared", "internal"),
                ("root", "own", "internal"),
            ];
            for (number, (user, key, class)) in (1..).zip(messages) {
                let values = format!(r#"'{{"ref": "{key}", "n": {number}}}', '{class}'"#);
                node.connect_as(user)
                    .run(&format!("INSERT INTO events (payload, _classification) VALUES ({values})"))
                    .await;
                if !is_one_batch && number < 5 {
                    done(number).await;
                }
            }
            if is_one_batch {
                root.run(define).await;
            }
            done(messages.len()).await;
            let rows = root.run("SELECT id, total, _classification, _tenant FROM sales ORDER BY total").await;
            assert_eq!(
                rows,
                ["shared 0 internal NULL", "open 1 internal NULL", "high 3 secret NULL", "own 7 internal n"]
            );
            assert_eq!(root.run("SELECT message_offset FROM system.dead_letters ORDER BY 1").await, ["5", "6"]);
            node.cut_power().await;
        }
    });
}
