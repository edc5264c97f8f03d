package dev.pteron;

import java.lang.ref.PhantomReference;
import java.lang.ref.Reference;
import java.lang.ref.ReferenceQueue;
import java.util.Collections;
import java.util.Set;
import java.util.concurrent.ConcurrentHashMap;

/**
 * Closes the modules that were dropped without {@code close}, as ExecuTorch allows. Each load
 * sweeps, so they can't pile up and no thread is needed. Android 7 has no Cleaner.
 */
final class Abandoned extends PhantomReference<Object> {
  private static final ReferenceQueue<Object> QUEUE = new ReferenceQueue<>();
  private static final Set<Abandoned> WATCHED =
      Collections.newSetFromMap(new ConcurrentHashMap<>());

  private final Runnable release;

  private Abandoned(Object module, Runnable release) {
    super(module, QUEUE);
    this.release = release;
  }

  static Abandoned watch(Object module, Runnable release) {
    for (Reference<?> dropped = QUEUE.poll(); dropped != null; dropped = QUEUE.poll()) {
      ((Abandoned) dropped).close();
    }
    Abandoned watcher = new Abandoned(module, release);
    WATCHED.add(watcher);
    return watcher;
  }

  void close() {
    WATCHED.remove(this);
    release.run();
  }
}
