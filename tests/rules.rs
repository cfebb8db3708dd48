//! Random rules, users and rows, against a model that judges one row at a time.

use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};

use crate::machine::Machine;
use crate::node::{Client, Running, run, seed, tiny_limits};

const USERS: [&str; 3] = ["ada", "bob", "cy"];
const TEAMS: [&str; 3] = ["red", "green", "blue"];
const TENANTS: [Option<&str>; 3] = [None, Some("north"), Some("south")];
const LEVELS: [&str; 4] = ["public", "internal", "confidential", "secret"];

struct Row {
    key: usize,
    owner: Option<&'static str>,
    team: Option<&'static str>,
    readers: Vec<&'static str>,
    n: Option<i64>,
    tenant: Option<&'static str>,
    level: usize,
    is_deleted: bool,
}

struct User {
    name: &'static str,
    roles: Vec<&'static str>,
    /// By the membership table.
    teams: Vec<Option<&'static str>>,
    home: Option<&'static str>,
    tenant: Option<&'static str>,
    clearance: usize,
}

enum Rule {
    Owns,
    IsAtHome,
    IsMember,
    IsReader,
    HasNoTeam,
    Below(i64),
    Among(Vec<Option<i64>>),
    Not(Box<Rule>),
    And(Box<[Rule; 2]>),
    Or(Box<[Rule; 2]>),
}

struct Policy {
    rule: Rule,
    role: &'static str,
    is_restrictive: bool,
    command: &'static str,
}

fn text(value: Option<&str>) -> String {
    value.map_or("NULL".into(), |value| format!("'{value}'"))
}

fn number(value: &Option<i64>) -> String {
    value.map_or("NULL".into(), |value| value.to_string())
}

fn maybe<T: Copy>(random: &mut StdRng, values: &[T]) -> Option<T> {
    values.choose(random).copied().filter(|_| random.random_bool(0.8))
}

fn some(random: &mut StdRng) -> Vec<&'static str> {
    TEAMS.into_iter().filter(|_| random.random_bool(0.4)).collect()
}

/// SQL's `IN`.
fn is_in<T: PartialEq>(value: Option<T>, list: &[Option<T>]) -> Option<bool> {
    match &value {
        _ if list.is_empty() => Some(false),
        Some(_) if list.contains(&value) => Some(true),
        Some(_) if !list.contains(&None) => Some(false),
        _ => None,
    }
}

impl Rule {
    fn random(random: &mut StdRng, depth: u32) -> Self {
        match random.random_range(0..if depth == 0 { 7 } else { 15 }) {
            0 => Self::Owns,
            1 => Self::IsAtHome,
            2 => Self::IsMember,
            3 => Self::IsReader,
            4 => Self::HasNoTeam,
            5 => Self::Below(random.random_range(0..5)),
            6 => Self::Among((0..random.random_range(1..5)).map(|_| maybe(random, &[0, 1, 2, 3])).collect()),
            7..10 => Self::Not(Self::random(random, depth - 1).into()),
            10..12 => Self::And([0; 2].map(|_| Self::random(random, depth - 1)).into()),
            _ => Self::Or([0; 2].map(|_| Self::random(random, depth - 1)).into()),
        }
    }

    fn sql(&self) -> String {
        match self {
            Self::Owns => "owner = current_user".into(),
            Self::IsAtHome => "team = user_attr('home')".into(),
            Self::IsMember => "team IN (SELECT team FROM members WHERE name = current_user)".into(),
            Self::IsReader => "array_has_any(readers, current_roles())".into(),
            Self::HasNoTeam => "team IS NULL".into(),
            Self::Below(limit) => format!("n < {limit}"),
            Self::Among(list) => format!("n IN ({})", list.iter().map(number).collect::<Vec<_>>().join(", ")),
            Self::Not(rule) => format!("NOT ({})", rule.sql()),
            Self::And(both) => format!("({}) AND ({})", both[0].sql(), both[1].sql()),
            Self::Or(both) => format!("({}) OR ({})", both[0].sql(), both[1].sql()),
        }
    }

    fn judge(&self, user: &User, row: &Row) -> Option<bool> {
        let either = |both: &[Rule; 2], deciding: bool| {
            let [a, b] = both.each_ref().map(|rule| rule.judge(user, row));
            if a == Some(deciding) || b == Some(deciding) { Some(deciding) } else { a.and(b) }
        };
        match self {
            Self::Owns => is_in(row.owner, &[Some(user.name)]),
            Self::IsAtHome => is_in(row.team, &[user.home]),
            Self::IsMember => is_in(row.team, &user.teams),
            Self::IsReader => Some(row.readers.iter().any(|reader| user.roles.contains(reader))),
            Self::HasNoTeam => Some(row.team.is_none()),
            Self::Below(limit) => row.n.map(|n| n < *limit),
            Self::Among(list) => is_in(row.n, list),
            Self::Not(rule) => rule.judge(user, row).map(|truth| !truth),
            Self::And(both) => either(both, false),
            Self::Or(both) => either(both, true),
        }
    }
}

#[derive(Default)]
struct World {
    users: Vec<User>,
    rows: Vec<Row>,
    policies: Vec<Policy>,
}

impl World {
    fn sees(&self, user: &User, row: &Row) -> bool {
        let applies = |policy: &&Policy| {
            policy.command != "DELETE" && (policy.role == "public" || user.roles.contains(&policy.role))
        };
        let of_kind = |is_restrictive| {
            self.policies.iter().filter(applies).filter(move |policy| policy.is_restrictive == is_restrictive)
        };
        let passes = |policy: &Policy| policy.rule.judge(user, row) == Some(true);
        [None, user.tenant].contains(&row.tenant)
            && row.level <= user.clearance
            && of_kind(false).any(passes)
            && of_kind(true).all(passes)
    }

    async fn change_users(&mut self, root: &Client, random: &mut StdRng) {
        self.users.clear();
        root.run("DELETE FROM members").await;
        for name in USERS {
            let (roles, home, tenant) = (some(random), maybe(random, &TEAMS), *TENANTS.choose(random).unwrap());
            let teams: Vec<_> = (0..random.random_range(0..3)).map(|_| maybe(random, &TEAMS)).collect();
            let clearance = random.random_range(1..4);
            let (listed, level) = ([&roles[..], &["staff"]].concat().join(", "), LEVELS[clearance]);
            root.run(&format!(
                "ALTER USER {name} ROLES {listed} TENANT {} CLEARANCE {level} ATTRIBUTES (home = {})",
                text(tenant),
                text(home)
            ))
            .await;
            for team in &teams {
                root.run(&format!("INSERT INTO members VALUES ('{name}', {})", text(*team))).await;
            }
            self.users.push(User { name, roles, teams, home, tenant, clearance });
        }
    }

    async fn change_policies(&mut self, root: &Client, random: &mut StdRng) {
        self.policies.clear();
        for place in 0..3 {
            let role = if place > 0 && random.random_bool(0.4) { TEAMS.choose(random).unwrap() } else { "public" };
            let command = ["ALL", "SELECT", "DELETE"][random.random_range(0..2 + place.min(1))];
            let policy = Policy {
                rule: Rule::random(random, 2),
                role,
                is_restrictive: place == 2 && random.random_bool(0.5),
                command,
            };
            let kind = if policy.is_restrictive { "RESTRICTIVE" } else { "PERMISSIVE" };
            let statement = format!(
                "DEFINE OR REPLACE POLICY p{place} ON t AS {kind} FOR {command} TO {role} USING ({})",
                policy.rule.sql()
            );
            println!("{statement}");
            root.run(&statement).await;
            self.policies.push(policy);
        }
    }

    async fn change_rows(&mut self, root: &Client, random: &mut StdRng) {
        for tenant in TENANTS {
            let mut values = Vec::new();
            for _ in 0..random.random_range(1..8) {
                let (key, owner, team, readers) =
                    (self.rows.len(), maybe(random, &USERS), maybe(random, &TEAMS), some(random));
                let (n, level) = (maybe(random, &[0, 1, 2, 3]), random.random_range(0..4));
                values.push(format!(
                    "({key}, {}, {}, '{readers:?}', {}, '{}')",
                    text(owner),
                    text(team),
                    number(&n),
                    LEVELS[level]
                ));
                self.rows.push(Row { key, owner, team, readers, n, tenant, level, is_deleted: false });
            }
            let insert =
                format!("INSERT INTO t (k, owner, team, readers, n, _classification) VALUES {}", values.join(", "));
            root.run(&format!("ALTER USER root TENANT {}; {insert}; ALTER USER root TENANT NULL", text(tenant))).await;
        }
        let key = random.random_range(0..self.rows.len());
        root.run(&format!("DELETE FROM t WHERE k = {key}")).await;
        self.rows[key].is_deleted = true;
    }

    /// Returns how many rows were shown.
    async fn compare(&self, clients: &[Client], random: &mut StdRng) -> usize {
        let mut shown = 0;
        for (user, client) in self.users.iter().zip(clients) {
            let keys = |is_asked: &dyn Fn(&Row) -> bool| -> Vec<_> {
                self.rows
                    .iter()
                    .filter(|row| is_asked(row) && self.sees(user, row))
                    .map(|row| row.key.to_string())
                    .collect()
            };
            let (key, name) = (random.random_range(0..self.rows.len()), user.name);
            let (present, ever, one) =
                (keys(&|row| !row.is_deleted), keys(&|_| true), keys(&|row| row.key == key && !row.is_deleted));
            assert_eq!(client.run("SELECT k FROM t ORDER BY k").await, present, "{name}");
            assert_eq!(client.run("SELECT count(*) FROM t").await, [present.len().to_string()], "{name}");
            assert_eq!(
                client.run("SELECT DISTINCT k FROM t FOR SYSTEM_TIME ALL FOR VALID_TIME ALL ORDER BY k").await,
                ever,
                "{name}"
            );
            assert_eq!(client.run(&format!("SELECT k FROM t WHERE k = {key}")).await, one, "{name}");
            shown += present.len();
        }
        shown
    }
}

#[test]
fn what_each_user_sees_is_what_a_row_by_row_model_allows() {
    run(async {
        let (random, mut world) = (&mut StdRng::seed_from_u64(seed()), World::default());
        let node = Running::start(&Machine::new(), tiny_limits()).await.unwrap();
        let root = node.connect();
        root.run("DEFINE TABLE t (k int PRIMARY KEY, owner string, team string, readers string[], n int); DEFINE TABLE members (name string, team string); DEFINE ROLE staff; GRANT ALL ON t TO staff").await;
        for (user, team) in USERS.into_iter().zip(TEAMS) {
            root.run(&format!("DEFINE USER {user}; DEFINE ROLE {team}")).await;
        }
        let (clients, mut shown) = (USERS.map(|user| node.connect_as(user)), 0);
        for round in 0..24 {
            if round % 2 == 0 {
                world.change_rows(&root, random).await;
            }
            if round % 3 == 0 {
                world.change_users(&root, random).await;
            }
            world.change_policies(&root, random).await;
            shown += world.compare(&clients, random).await;
            root.run(["WAIT FOR INDEXER", "FLUSH; WAIT FOR INDEXER", "COMPACT"].choose(random).unwrap()).await;
            shown += world.compare(&clients, random).await;
        }
        assert!(shown > 200, "only {shown} rows were ever visible");
        node.cut_power().await;
    });
}
