//! The audit, when its disk, its objects or its node fail.

use crate::machine::{Fault, Machine};
use crate::node::{Running, eventually, run, usual_limits};

async fn started() -> (Machine, Running) {
    let machine = Machine::new();
    let node = Running::start(&machine, usual_limits()).await.unwrap();
    node.connect().run("DEFINE TABLE t (k int PRIMARY KEY); INSERT INTO t VALUES (1)").await;
    (machine, node)
}

#[test]
fn a_statement_that_cannot_be_recorded_does_not_run() {
    run(async {
        let (machine, node) = started().await;
        let root = node.connect();
        for statement in ["SELECT * FROM t", "INSERT INTO t VALUES (2)", "DROP TABLE t", "DEFINE USER eve"] {
            machine.state.lock().fails_audit = true;
            let refusal = root.start(statement).await.err().expect(statement);
            assert!(refusal.message.contains("cannot be recorded"), "{refusal}");
        }
        machine.state.lock().fails_audit = false;
        assert_eq!(root.run("SELECT k FROM t").await, ["1"]);
        assert_eq!(root.run("SELECT count(*) FROM system.principals WHERE name = 'eve'").await, ["0"]);
        root.run("VERIFY AUDIT").await;
        node.cut_power().await;
    });
}

#[test]
fn a_result_that_is_left_or_outlived_is_on_record() {
    run(async {
        let (_, node) = started().await;
        let root = node.connect();
        drop(root.start("SELECT 'left' FROM t").await.unwrap());
        let unread = root.start("SELECT 'outlived' FROM t").await.unwrap();
        let trail = "SELECT tables[1], sqlstate FROM system.audit WHERE statement LIKE 'SELECT ''%' ORDER BY logged_at";
        assert_eq!(root.run(trail).await, ["t 57014", "t NULL"]);
        let node = node.crash().await;
        drop(unread);
        assert_eq!(node.connect().run(trail).await, ["t 57014", "t 40003"]);
        node.cut_power().await;
    });
}

#[test]
fn a_write_whose_caller_left_during_its_commit_has_an_unknown_outcome() {
    run(async {
        let (machine, node) = started().await;
        let (root, stalled) = (node.connect(), machine.stall.write().await);
        let before = machine.state.lock().syncs_begun;
        tokio::select! {
            _ = root.attempt("INSERT INTO t VALUES (2)") => panic!("it did not wait for its sync"),
            () = eventually(|| machine.state.lock().syncs_begun > before) => {}
        }
        drop(stalled);
        assert_eq!(root.run("SELECT sqlstate FROM system.audit WHERE statement LIKE 'INSERT%(2)'").await, ["40003"]);
        node.cut_power().await;
    });
}

#[test]
fn a_changed_or_missing_run_fails_verification() {
    run(async {
        let (machine, mut node) = started().await;
        for _ in 0..2 {
            node.connect().run(&("SELECT 1;".repeat(30) + "VERIFY AUDIT; VERIFY AUDIT")).await;
            node = node.crash().await;
        }
        let root = node.connect();
        let earlier: Vec<_> =
            machine.state.lock().objects.clone().into_iter().filter(|(path, _)| path.ends_with(".audit")).collect();
        assert!(earlier.len() >= 4);
        for (path, sound) in earlier {
            let mut changed = sound.to_vec();
            changed[sound.len() / 2] ^= 1;
            machine.state.lock().objects.insert(path.clone(), changed.into());
            assert_eq!(root.refusal("VERIFY AUDIT").await, "XX001");
            machine.state.lock().objects.remove(&path);
            assert_eq!(root.refusal("VERIFY AUDIT").await, "XX001");
            machine.state.lock().objects.insert(path, sound);
            root.run("VERIFY AUDIT").await;
        }
        machine.lose_folder("audit");
        let node = node.crash().await;
        assert_eq!(node.connect().refusal("VERIFY AUDIT").await, "XX001");
        node.cut_power().await;
    });
}

#[test]
fn no_failed_call_loses_or_repeats_an_entry() {
    run(async {
        for fault in [Fault::Refused, Fault::ReplyLost] {
            for nth in 1.. {
                let (machine, node) = started().await;
                let (root, mut answered) = (node.connect(), Vec::new());
                let struck = {
                    let mut state = machine.state.lock();
                    (state.counts_audit, state.fault) = (true, Some((state.calls + nth, fault)));
                    state.calls + nth
                };
                for number in 0..3 {
                    let statement = format!("SELECT {number} FROM t");
                    answered.extend(root.attempt(&statement).await.is_ok().then_some(statement));
                    drop(root.attempt("VERIFY AUDIT").await);
                }
                let was_struck = machine.state.lock().calls >= struck;
                machine.state.lock().fault = None;
                // As after `kill -9`, what was written stays written.
                machine.state.lock().keep_unsynced("audit");
                let node = node.crash().await;
                let trail = "SELECT statement FROM system.audit WHERE statement LIKE 'SELECT _ FROM t' AND sqlstate IN ('00000', '40003') ORDER BY 1";
                assert_eq!(
                    node.connect().run(&format!("VERIFY AUDIT; {trail}")).await,
                    answered,
                    "{fault:?} at call {nth}"
                );
                node.cut_power().await;
                if !was_struck {
                    assert!(nth > 10);
                    break;
                }
            }
        }
    });
}
