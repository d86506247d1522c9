import java.nio.charset.StandardCharsets;
import java.util.HashMap;
import java.util.Map;
import java.util.Set;
import java.util.Vector;
import org.rocksdb.BlockBasedTableConfig;
import org.rocksdb.LRUCache;
import org.rocksdb.Options;
import org.rocksdb.RocksDB;
import org.rocksdb.RocksDBException;
import org.rocksdb.RocksIterator;
import site.ycsb.ByteArrayByteIterator;
import site.ycsb.ByteIterator;
import site.ycsb.DB;
import site.ycsb.DBException;
import site.ycsb.Status;

/**
 * Joins YCSB to RocksDB, for records of one field. Reads bypass the page cache, and the block cache holds a twelfth of
 * the data, so that a small database waits for its disk as a large one does.
 */
public final class RocksDbStore extends DB {
  private static final String FIELD = "field0";
  private static final long BUFFER_BYTES = 8 << 20;

  /** Each of YCSB's threads has a store, and they share this. */
  private static RocksDB database;
  private static int users;

  @Override
  public void init() throws DBException {
    synchronized (RocksDbStore.class) {
      if (users++ > 0) {
        return;
      }
      Options options = new Options().setCreateIfMissing(true).setWriteBufferSize(BUFFER_BYTES);
      options.setUseDirectReads(true).setUseDirectIoForFlushAndCompaction(true);
      options.setTableFormatConfig(new BlockBasedTableConfig().setBlockCache(new LRUCache(BUFFER_BYTES)));
      try {
        database = RocksDB.open(options, getProperties().getProperty("dir"));
      } catch (RocksDBException error) {
        throw new DBException(error);
      }
    }
  }

  @Override
  public void cleanup() {
    synchronized (RocksDbStore.class) {
      if (--users == 0) {
        database.close();
      }
    }
  }

  @Override
  public Status read(String table, String key, Set<String> fields, Map<String, ByteIterator> record) {
    return attempt(() -> {
      byte[] value = database.get(bytes(key));
      if (value == null) {
        throw new RocksDBException("there is no record " + key);
      }
      record.put(FIELD, new ByteArrayByteIterator(value));
    });
  }

  @Override
  public Status scan(
      String table, String first, int count, Set<String> fields, Vector<HashMap<String, ByteIterator>> records) {
    return attempt(() -> {
      try (RocksIterator cursor = database.newIterator()) {
        for (cursor.seek(bytes(first)); cursor.isValid() && records.size() < count; cursor.next()) {
          records.add(new HashMap<>(Map.of(FIELD, new ByteArrayByteIterator(cursor.value()))));
        }
        cursor.status();
      }
    });
  }

  @Override
  public Status insert(String table, String key, Map<String, ByteIterator> record) {
    return attempt(() -> database.put(bytes(key), record.get(FIELD).toArray()));
  }

  @Override
  public Status update(String table, String key, Map<String, ByteIterator> record) {
    return insert(table, key, record);
  }

  @Override
  public Status delete(String table, String key) {
    return attempt(() -> database.delete(bytes(key)));
  }

  private interface Operation {
    void run() throws RocksDBException;
  }

  private static Status attempt(Operation operation) {
    try {
      operation.run();
      return Status.OK;
    } catch (RocksDBException error) {
      System.err.println(error);
      return Status.ERROR;
    }
  }

  private static byte[] bytes(String key) {
    return key.getBytes(StandardCharsets.UTF_8);
  }
}
