-- A tour of Quire. `quire demo` runs it on a temporary node.

-- A table is strict: it has types, a key and checks.
DEFINE TABLE stations (
    code     string PRIMARY KEY,
    name     string NOT NULL,
    altitude int CHECK (altitude >= 0),
    tags     string[]
);

-- Every write records where it came from, and how sure that source is.
SET source = 'survey of 2019';
INSERT INTO stations VALUES
    ('ZUG', 'Zugspitze', 2962, ['alpine']),
    ('IZO', 'Izaña', 2373, ['island']),
    ('BRW', 'Barrow', 11, ['arctic', 'coast']);

-- An update adds a version of a row, with provenance of its own.
SET source = 'field report';
SET confidence = '0.7';
UPDATE stations SET name = 'Utqiaġvik' WHERE code = 'BRW' RETURNING code, name;
SELECT code, name, _source, _confidence, _commit FROM stations ORDER BY code;
RESET ALL;

-- A fact can say when it is true in the world. A query shows what holds now.
INSERT INTO stations (code, name, _valid_from, _valid_to) VALUES ('OLD', 'Closed long ago', '1957-01-01', '1984-01-01');
SELECT count(*) FROM stations;

-- A collection takes fields that nobody declared.
DEFINE COLLECTION readings;
INSERT INTO readings (station, celsius) VALUES ('ZUG', -11.5), ('ZUG', -8), ('IZO', 9.25), ('BRW', -24);
INSERT INTO readings (station, celsius, note) VALUES ('IZO', 14, 'dust from the Sahara');

-- Queries are SQL, with joins, windows and JSON. The pipe operator is there if you like it.
SELECT s.name, (r.doc->>'celsius')::float AS celsius
FROM readings r JOIN stations s ON s.code = r.doc->>'station'
|> AGGREGATE avg(celsius) AS mean, count(*) AS readings GROUP BY name
|> ORDER BY mean;

-- A read by key goes through the key index.
SELECT name, altitude FROM stations WHERE code = 'IZO';

-- Commits wait in the write-ahead log until a flush moves them to plain Parquet files.
FLUSH;
SELECT table_name, row_count, bytes FROM system.segments ORDER BY table_name;
