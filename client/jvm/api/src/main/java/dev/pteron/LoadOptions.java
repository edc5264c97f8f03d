package dev.pteron;

import static java.util.Objects.requireNonNull;

import dev.pteron.internal.proto.ModelRef;
import dev.pteron.internal.proto.OpenSession;
import dev.pteron.internal.proto.Placement;
import java.util.concurrent.TimeUnit;
import org.jspecify.annotations.Nullable;

/** How to load a module. It is immutable: each method returns a changed copy. */
public final class LoadOptions {
  private final @Nullable Long version;
  private final String device;
  final Timeout timeout;

  /** Makes the defaults: the server's choice of version and device, and no timeout. */
  public LoadOptions() {
    this(null, "", Timeout.NONE);
  }

  private LoadOptions(@Nullable Long version, String device, Timeout timeout) {
    this.version = version;
    this.device = device;
    this.timeout = timeout;
  }

  /** Names the model and the device, as a request does. */
  OpenSession target(String model) {
    ModelRef.Builder ref = ModelRef.newBuilder().setName(model);
    if (version != null) {
      ref.setVersion(version);
    }
    Placement.Builder placement = Placement.newBuilder().setDevice(device);
    return OpenSession.newBuilder().setModel(ref).setPlacement(placement).build();
  }

  /** Keeps to one version. Otherwise a module follows the server's default as that changes. */
  public LoadOptions withVersion(long version) {
    if (version < 0) {
      throw new IllegalArgumentException("a version can't be negative, as " + version + " is");
    }
    return new LoadOptions(version, device, timeout);
  }

  /** Runs every call on one device, such as {@code cuda:0}. A call that can't run there fails. */
  public LoadOptions withDevice(String device) {
    return new LoadOptions(version, requireNonNull(device), timeout);
  }

  /** Limits the load, and then each call with its retries. See also {@link Module#withTimeout}. */
  public LoadOptions withTimeout(long timeout, TimeUnit unit) {
    return new LoadOptions(version, device, Timeout.of(timeout, unit));
  }
}
