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

-- Every row has two times: when it is true in the world, and when Quire believed it. Tea has cost 100 since January.
DEFINE TABLE prices (item string PRIMARY KEY, cents int);
INSERT INTO prices (item, cents, _valid_from) VALUES ('tea', 100, '2024-01-01');

-- That was commit 4. Now we learn that tea was on offer in March.
UPDATE prices FOR PORTION OF VALID_TIME FROM '2024-03-01' TO '2024-04-01' SET cents = 90;

--   believed
--   since 5   |   100   |   90   |   100 ...
--   since 4   |   100 ...
--            Jan       Mar      Apr       true in the world
-- What did it cost in March, and what did we believe before that it had cost then?
SELECT today.cents AS known_now, earlier.cents AS believed_then
FROM prices FOR VALID_TIME AS OF '2024-03-15' today,
     prices FOR SYSTEM_TIME AS OF COMMIT 4 FOR VALID_TIME AS OF '2024-03-15' earlier;

-- A branch copies nothing, so try a change there. Transactions are serializable.
DEFINE BRANCH trial;
USE BRANCH trial;
BEGIN;
UPDATE prices SET cents = cents * 2;
INSERT INTO prices VALUES ('jam', 300);
COMMIT;
USE BRANCH main;
SELECT * FROM prices;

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

-- Text and vectors are searched in SQL.
DEFINE ANALYZER english FILTERS lowercase, stopwords(english), stemmer(english);
DEFINE TABLE logs (id int PRIMARY KEY, author string, body string ANALYZER english, embedding vector(2));
DEFINE INDEX by_words ON logs FIELDS body SEARCH;
DEFINE INDEX by_meaning ON logs FIELDS embedding VECTOR cosine;
INSERT INTO logs VALUES
    (1, 'ada', 'Storm broke the mast', [0.9, 0.1]),
    (2, 'ada', 'Clear skies all day', [0.1, 0.9]),
    (3, 'bob', 'Storms, and more storms', [0.8, 0.2]);
SELECT id, body FROM logs ORDER BY embedding <=> [1, 0] LIMIT 2 APPROXIMATE;

-- A policy hides rows from every query of a user. One search by two users: a hidden row does not even move a score.
DEFINE USER ada;
GRANT SELECT ON logs TO ada;
DEFINE POLICY own ON logs USING (author = current_user);
DEFINE VIEW stormy AS
SELECT id, search::snippet(body, 'storm'), round(search::score(body, 'storm'), 3) AS score
FROM logs WHERE body MATCHES 'storm' ORDER BY search::score(body, 'storm') DESC LIMIT 10;
GRANT SELECT ON stormy TO ada;
SELECT * FROM stormy;
SET act_as = 'ada';
SELECT * FROM stormy;
RESET act_as;

-- The same search in the past, just before a delete.
DELETE FROM logs WHERE id = 3;
SELECT * FROM stormy AS OF COMMIT last_commit_id() - 1;

-- The audit says who asked what.
SELECT acting_as, statement, row_count FROM system.audit WHERE acting_as = 'ada' ORDER BY logged_at;

-- Commits wait in the write-ahead log until a flush moves them to plain Parquet files.
FLUSH;
SELECT table_name, row_count, bytes FROM system.segments ORDER BY table_name;
