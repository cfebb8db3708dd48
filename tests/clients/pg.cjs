// Prints what node's pg finds and does, for test_postgres_clients.py to check.
const { Pool } = require("pg");

async function main() {
  const pool = new Pool();
  await pool.query(`CREATE TABLE t (k int PRIMARY KEY, s text, at timestamptz, plain timestamp, j jsonb,
                    tags text[], y bytea, b bool)`);
  const time = new Date("2024-01-02T03:04:05.678Z");
  const values = [1, "é'", time, time, { a: [1] }, ["x", null, "y,z"], Buffer.from([0, 255]), false];
  await pool.query("INSERT INTO t VALUES ($1, $2, $3, $4, $5, $6, $7, $8)", values);
  const updated = (await pool.query("UPDATE t SET b = $1 WHERE k = ANY($2)", [true, [1, 2]])).rowCount;
  const code = await pool.query("INSERT INTO t (k) VALUES ($1)", [1]).catch((refusal) => refusal.code);
  const named = [];
  for (const run of [1, 2]) {
    named.push((await pool.query({ name: "count", text: "SELECT count(*) FROM t WHERE k <= $1", values: [run] })).rows[0].count);
  }
  const several = (await pool.query("SELECT 1; SELECT 2")).length;
  const { rows } = await pool.query("SELECT * FROM t LIMIT $1", [5]);
  console.log(JSON.stringify({ rows, updated, code, named, several }));
  await pool.end();
}

main();
