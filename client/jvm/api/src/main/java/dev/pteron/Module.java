package dev.pteron;

import dev.pteron.PteronException.Reason;
import dev.pteron.internal.proto.DescribeModelResponse;
import dev.pteron.internal.proto.MethodMeta;
import java.io.Closeable;
import java.util.Arrays;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.TimeUnit;
import org.jspecify.annotations.Nullable;

/**
 * An ExecuTorch program that runs on a Pteron server, with the methods of ExecuTorch's class of
 * that name. Import it by name, since {@code import dev.pteron.*} clashes with {@code
 * java.lang.Module}.
 *
 * <p>Any number of threads may share a module. A failed call throws a {@link PteronException}, and
 * using a closed module throws an {@link IllegalStateException}.
 *
 * <p>If the program has mutable state, such as a KV cache, each module has its own. Its calls then
 * run in the order that they were made, and are never retried. One that fails either leaves the
 * state as it was or throws {@link SessionLostException}. One that is cancelled loses the state.
 */
public final class Module implements Closeable {
  private final Model model;
  private final Timeout timeout;
  private final Abandoned watcher;

  /** The module that this is a view of, which must not count as abandoned before this one. */
  private final @Nullable Module original;

  Module(Model model, Timeout timeout) {
    this.model = model;
    this.timeout = timeout;
    this.original = null;
    this.watcher = Abandoned.watch(this, model::close);
  }

  private Module(Module viewed, Timeout timeout) {
    this.model = viewed.model;
    this.timeout = timeout;
    this.original = viewed.original == null ? viewed : viewed.original;
    this.watcher = viewed.watcher;
  }

  /**
   * Loads a model, and blocks until it is ready. For a token or a private certificate authority, or
   * to share a connection between modules, use {@link Client#load}.
   *
   * @param location a model's URL, such as {@code https://models.example.com:8001/resnet18}. On the
   *     desktop it may be the path of a .pte file, which then gets a private server of its own.
   */
  public static Module load(String location) {
    return load(location, new LoadOptions());
  }

  /** As {@link #load(String)}, with options. */
  public static Module load(String location, LoadOptions options) {
    Location found = new Location(location);
    try {
      return Futures.await(found.client.loadOwned(found.model, options));
    } catch (RuntimeException e) {
      found.client.close();
      throw e;
    }
  }

  /**
   * Runs the default method: {@code forward}, or else the only one. Interrupting the thread cancels
   * the call.
   *
   * @param inputs every input in order, including None and the scalars that were baked in
   * @return every output in order
   */
  public EValue[] forward(EValue... inputs) {
    return execute("", inputs);
  }

  /** As {@link #forward}, for any method. */
  public EValue[] execute(String methodName, EValue... inputs) {
    return Futures.await(model.execute(this, methodName, inputs, timeout.fromNow(), false));
  }

  /**
   * As {@link #forward}, without blocking. Cancelling the future cancels the call. It is completed
   * on a background thread, which its callbacks may block.
   */
  public CompletableFuture<EValue[]> forwardAsync(EValue... inputs) {
    return executeAsync("", inputs);
  }

  /** As {@link #forwardAsync}, for any method. */
  public CompletableFuture<EValue[]> executeAsync(String methodName, EValue... inputs) {
    return model.execute(this, methodName, inputs, timeout.fromNow(), true);
  }

  /**
   * Returns a view whose calls each have this long, retries included. It shares this module's
   * state, and closing either closes both. A view is cheap enough to make for one call.
   */
  public Module withTimeout(long timeout, TimeUnit unit) {
    return new Module(this, Timeout.of(timeout, unit));
  }

  /** Checks that a method exists. The server has already loaded them all. */
  public void loadMethod(String methodName) {
    MethodMetadata unused = getMethodMetadata(methodName);
  }

  /** Returns the names of its methods. */
  public String[] getMethods() {
    DescribeModelResponse description = model.description();
    String[] names = new String[description.getMethodsCount()];
    Arrays.setAll(names, i -> description.getMethods(i).getName());
    return names;
  }

  /**
   * Returns a method's signature, in the version that {@link #getVersion} gives.
   *
   * @throws NotFoundException if there is no such method
   */
  public MethodMetadata getMethodMetadata(String methodName) {
    DescribeModelResponse description = model.description();
    for (MethodMeta method : description.getMethodsList()) {
      if (method.getName().equals(methodName)) {
        return new MethodMetadata(method);
      }
    }
    throw PteronException.of(
        Reason.METHOD_NOT_FOUND,
        description.getModel().getName()
            + " has no method "
            + methodName
            + ", only "
            + Arrays.toString(getMethods()));
  }

  /** Returns the version of the model that answered last, or before any call the one loaded. */
  public long getVersion() {
    return model.description().getModel().getVersion();
  }

  /** Returns whether its calls see the state that earlier ones left. */
  public boolean isStateful() {
    return model.description().getStateful();
  }

  /**
   * Drops its state, so that the next call begins from the program's initial one. This is also the
   * way on from a {@link SessionLostException}, which is what any unfinished calls get.
   */
  public void resetState() {
    model.resetState();
  }

  /** The same as {@link #close}. */
  public void destroy() {
    close();
  }

  /** Cancels its unfinished calls and frees its state, without blocking. It may be called twice. */
  @Override
  public void close() {
    watcher.close();
  }
}
