package dev.pteron;

import dev.pteron.PteronException.Reason;
import io.grpc.Deadline;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.CompletionException;
import java.util.concurrent.ExecutionException;
import java.util.concurrent.Executor;
import java.util.concurrent.Executors;
import java.util.concurrent.Future;
import java.util.concurrent.ScheduledThreadPoolExecutor;
import java.util.concurrent.TimeUnit;
import java.util.function.BiConsumer;
import java.util.function.Function;
import org.jspecify.annotations.Nullable;

/** Futures whose cancellation reaches the work behind them, and the threads that they run on. */
final class Futures {
  /** Runs all that may block, callers' callbacks too. Its threads end when idle. */
  static final Executor WORKERS = Executors.newCachedThreadPool(Futures::daemon);

  private static final ScheduledThreadPoolExecutor TIMER =
      new ScheduledThreadPoolExecutor(1, Futures::daemon);

  static {
    TIMER.setRemoveOnCancelPolicy(true);
    TIMER.setKeepAliveTime(1, TimeUnit.MINUTES);
    TIMER.allowCoreThreadTimeOut(true);
  }

  private Futures() {}

  /** Hands over the value or else the failure, as it was thrown. */
  @SuppressWarnings("FutureReturnValueIgnored") // No action throws.
  static <T> void whenDone(CompletableFuture<T> future, BiConsumer<T, @Nullable Throwable> action) {
    future.whenComplete(
        (value, error) ->
            action.accept(value, error instanceof CompletionException ? error.getCause() : error));
  }

  static void whenDone(CompletableFuture<?> future, Runnable action) {
    whenDone(future, (value, error) -> action.run());
  }

  /** As {@code thenApply}, but a result that ends early cancels its source. */
  static <T, R> CompletableFuture<R> map(CompletableFuture<T> source, Function<T, R> function) {
    CompletableFuture<R> result = source.thenApply(function);
    whenDone(result, () -> source.cancel(false));
    return result;
  }

  /** Runs an action at a deadline, if there is one and {@code unless} isn't done by then. */
  static void at(@Nullable Deadline deadline, CompletableFuture<?> unless, Runnable action) {
    if (deadline != null) {
      Future<?> timer = deadline.runOnExpiration(() -> WORKERS.execute(action), TIMER);
      whenDone(unless, () -> timer.cancel(false));
    }
  }

  static <T> CompletableFuture<T> failed(Throwable error) {
    CompletableFuture<T> future = new CompletableFuture<>();
    future.completeExceptionally(error);
    return future;
  }

  /** Waits for a call, and cancels it if the thread is interrupted. */
  static <T> T await(CompletableFuture<T> future) {
    try {
      return future.get();
    } catch (InterruptedException e) {
      Thread.currentThread().interrupt();
      if (!future.cancel(false) && !future.isCompletedExceptionally()) {
        return future.join();
      }
      throw Failures.interrupted(e);
    } catch (ExecutionException e) {
      Throwable cause = e.getCause();
      if (cause instanceof PteronException) {
        throw ((PteronException) cause).rethrown();
      }
      if (cause instanceof Error) {
        throw (Error) cause;
      }
      throw PteronException.of(Reason.OTHER, String.valueOf(cause), e);
    }
  }

  private static Thread daemon(Runnable work) {
    Thread thread = new Thread(work, "pteron");
    thread.setDaemon(true);
    return thread;
  }
}
