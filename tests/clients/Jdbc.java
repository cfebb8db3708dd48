import java.math.BigDecimal;
import java.sql.*;
import java.util.*;

/** Prints what the JDBC driver finds and does, for test_postgres_clients.py to check. */
public class Jdbc {
    static void print(String title, ResultSet rows, String... columns) throws SQLException {
        var lines = new ArrayList<String>();
        while (rows.next()) {
            var values = new ArrayList<String>();
            for (var column : columns) values.add(rows.getString(column));
            lines.add(String.join(" ", values));
        }
        System.out.println(title + ": " + String.join(", ", lines));
    }

    static void describe(DatabaseMetaData about) throws SQLException {
        print("tables", about.getTables(null, "public", "%", new String[] {"TABLE", "VIEW"}), "TABLE_NAME", "TABLE_TYPE");
        print("columns", about.getColumns(null, "public", "books", "%"),
                "COLUMN_NAME", "TYPE_NAME", "COLUMN_SIZE", "IS_AUTOINCREMENT");
        print("key", about.getPrimaryKeys(null, "public", "books"), "COLUMN_NAME", "KEY_SEQ");
        print("indexes", about.getIndexInfo(null, "public", "books", false, false), "INDEX_NAME", "COLUMN_NAME");
        print("schemas", about.getSchemas(), "TABLE_SCHEM");
        print("foreign keys", about.getImportedKeys(null, "public", "books"), "FK_NAME");
        about.getCatalogs().next();
        about.getTypeInfo().next();
    }

    static void writeAndRead(Connection db) throws SQLException {
        var insert = db.prepareStatement("INSERT INTO books (title, price) VALUES (?, ?)", new String[] {"id"});
        for (int n = 0; n < 300; n++) {
            insert.setString(1, "book " + n);
            insert.setBigDecimal(2, new BigDecimal(n));
            insert.addBatch();
        }
        int written = Arrays.stream(insert.executeBatch()).sum();
        long last = 0;
        for (var keys = insert.getGeneratedKeys(); keys.next(); ) last = keys.getLong(1);
        db.commit();
        System.out.println("batch: " + written + " rows, last key " + last);

        var query = db.prepareStatement("SELECT price FROM books WHERE id > ?");
        query.setFetchSize(7);
        query.setInt(1, 0);
        int count = 0;
        var sum = BigDecimal.ZERO;
        // From its fifth run on, the driver names the statement and asks for binary.
        for (int run = 0; run < 7; run++) {
            count = 0;
            sum = BigDecimal.ZERO;
            for (var rows = query.executeQuery(); rows.next(); count++) sum = sum.add(rows.getBigDecimal(1));
        }
        System.out.println("fetched: " + count + " rows, " + sum);
    }

    static void values(Connection db) throws SQLException {
        db.createStatement().execute("CREATE TABLE t (day date, at timestamp, tags text[], v vector(2))");
        var insert = db.prepareStatement("INSERT INTO t VALUES (?, ?, ?, ?::vector)");
        insert.setDate(1, java.sql.Date.valueOf("2024-02-29"));
        insert.setTimestamp(2, Timestamp.valueOf("2024-02-29 23:30:00.5"));
        insert.setArray(3, db.createArrayOf("text", new String[] {"a", "b"}));
        insert.setString(4, "[1, 2]");
        insert.executeUpdate();
        var row = db.createStatement().executeQuery("SELECT * FROM t");
        row.next();
        var tags = Arrays.toString((Object[]) row.getArray(3).getArray());
        System.out.println("values: " + row.getDate(1) + " " + row.getTimestamp(2) + " " + tags + " " + row.getObject(4));
    }

    public static void main(String[] arguments) throws SQLException {
        var given = System.getenv();
        var url = "jdbc:postgresql://" + given.get("PGHOST") + ":" + given.get("PGPORT") + "/" + given.get("PGDATABASE");
        try (var db = DriverManager.getConnection(url, given.get("PGUSER"), given.get("PGPASSWORD"))) {
            describe(db.getMetaData());
            db.setTransactionIsolation(Connection.TRANSACTION_READ_COMMITTED);
            db.setAutoCommit(false);
            writeAndRead(db);
            values(db);
            var mark = db.setSavepoint();
            try {
                db.createStatement().execute("INSERT INTO books (id, title) VALUES (1000, 'new'), (1, 'taken')");
            } catch (SQLException refusal) {
                db.rollback(mark);
                var count = db.createStatement().executeQuery("SELECT count(*) FROM books");
                count.next();
                System.out.println("rolled back: " + refusal.getSQLState() + ", " + count.getInt(1) + " rows");
            }
        }
    }
}
