package dev.pteron;

import static java.util.Objects.requireNonNull;

import dev.pteron.PteronException.Reason;
import dev.pteron.internal.Launcher;
import dev.pteron.internal.Log;
import dev.pteron.internal.Transport;
import dev.pteron.internal.proto.DescribeRuntimeRequest;
import dev.pteron.internal.proto.ModelServiceGrpc;
import io.grpc.ChannelCredentials;
import io.grpc.InsecureChannelCredentials;
import io.grpc.ManagedChannelBuilder;
import io.grpc.TlsChannelCredentials;
import java.io.Closeable;
import java.io.File;
import java.io.IOException;
import java.io.InputStream;
import java.util.Iterator;
import java.util.ServiceLoader;
import java.util.concurrent.Callable;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.TimeUnit;
import org.jspecify.annotations.Nullable;

/**
 * A connection to a server, which any number of modules and threads may share. It connects when it
 * is first used, and again whenever it needs to. Keep one for each server.
 */
public final class Client implements Closeable {
  private final Connection connection;
  private final Launcher.@Nullable Server server;

  private Client(Connection connection, Launcher.@Nullable Server server) {
    this.connection = connection;
    this.server = server;
  }

  /**
   * Begins a client.
   *
   * @param url such as {@code https://models.example.com:8001}, or {@code http://} for no TLS
   */
  public static Builder builder(String url) {
    return new Builder(Endpoint.ofServer(url));
  }

  /**
   * Starts a server that only this process can call, on the desktop. Its models share one pool of
   * threads and memory. It ends when the client is closed or the JVM ends.
   *
   * @param repository the path of a folder of models, or of one .pte file
   */
  public static Client startLocal(String repository) {
    Launcher.Server server = LocalServers.launch(new File(repository));
    Builder builder =
        builder("http://" + server.address()).token(server.key()).maxMessageSize(Integer.MAX_VALUE);
    Connection connection = builder.connect(builder.channel().proxyDetector(address -> null));
    // Once it has ended, another program may take its port.
    Futures.whenDone(
        server.ended(),
        (how, error) -> connection.end(PteronException.of(Reason.UNAVAILABLE, how, error)));
    return new Client(connection, server);
  }

  /** Loads one of the server's models by name, and blocks until it is ready. */
  public Module load(String model) {
    return load(model, new LoadOptions());
  }

  /** As {@link #load(String)}, with options. */
  public Module load(String model, LoadOptions options) {
    return Futures.await(loadAsync(model, options));
  }

  /** As {@link #load(String)}, without blocking. */
  public CompletableFuture<Module> loadAsync(String model) {
    return loadAsync(model, new LoadOptions());
  }

  /** As {@link #load(String, LoadOptions)}, without blocking. */
  public CompletableFuture<Module> loadAsync(String model, LoadOptions options) {
    return load(model, options, () -> {});
  }

  /** Loads one of the server's language models by name, and blocks until it is ready. */
  public LlmModule loadLlm(String model) {
    return loadLlm(model, new LoadOptions());
  }

  /** As {@link #loadLlm(String)}, with options. Their timeout covers each whole answer. */
  public LlmModule loadLlm(String model, LoadOptions options) {
    LlmModule module = new LlmModule(converse(model, options, () -> {}));
    try {
      module.load();
      return module;
    } catch (RuntimeException e) {
      module.close();
      throw e;
    }
  }

  /** Asks what the server can run, and blocks until it answers. */
  public PteronRuntime getRuntime() {
    connection.checkOpen();
    DescribeRuntimeRequest request = DescribeRuntimeRequest.getDefaultInstance();
    return new PteronRuntime(
        Futures.await(connection.call(ModelServiceGrpc.getDescribeRuntimeMethod(), request, null)));
  }

  /** Ends its modules and cancels their calls, without blocking. It may be called twice. */
  @Override
  public void close() {
    connection.close();
    if (server != null) {
      server.stop();
    }
  }

  /** Loads a module that closes this client with itself. */
  CompletableFuture<Module> loadOwned(String model, LoadOptions options) {
    return load(model, options, this::close);
  }

  /** The conversation runs {@code release} when it is closed. */
  Conversation converse(String model, LoadOptions options, Runnable release) {
    return new Conversation(connection, options.target(model), options.timeout, release);
  }

  private CompletableFuture<Module> load(String model, LoadOptions options, Runnable release) {
    return Futures.map(
        Model.load(connection, model, options, release),
        loaded -> new Module(loaded, options.timeout));
  }

  /** The settings of a {@link Client}. */
  public static final class Builder {
    /** A status message may be some 6,000 bytes, and thrice that once it is escaped. */
    private static final int MAX_HEADER_BYTES = 32 << 10;

    private final Endpoint endpoint;
    private TlsChannelCredentials.@Nullable Builder tls;
    private @Nullable Callable<String> tokenSource;
    private @Nullable Boolean balance;
    private Timeout connectTimeout = Timeout.of(10, TimeUnit.SECONDS);
    private int maxAttempts = 5;
    private int maxMessageSize = 128 << 20;

    Builder(Endpoint endpoint) {
      this.endpoint = endpoint;
    }

    /** Sends an API key or another fixed bearer token with each call. */
    public Builder token(String token) {
      String clean = Tokens.clean(token);
      return tokenSource(() -> clean);
    }

    /**
     * Sends a bearer token that expires, such as a JWT. The source is asked before the first call,
     * and again whenever the server rejects its token; that call is then sent once more. So it
     * should give a fresh token each time. It runs on a background thread, and may block. The token
     * is kept until it is rejected, so build a new client when the user changes.
     */
    public Builder tokenSource(Callable<String> source) {
      tokenSource = requireNonNull(source);
      return this;
    }

    /**
     * Trusts only these certificate authorities, in place of the system's.
     *
     * @param pem one or more certificates. It is read now, and not closed.
     */
    public Builder trustedCertificates(InputStream pem) throws IOException {
      tls().trustManager(Pem.certificates(pem));
      return this;
    }

    /**
     * Presents a certificate, to a server that asks for one. Both streams are read now, and not
     * closed.
     *
     * @param chainPem the client's certificate, and then any intermediate ones
     * @param keyPem its private key, as unencrypted PKCS #8 ({@code BEGIN PRIVATE KEY})
     */
    public Builder clientCertificate(InputStream chainPem, InputStream keyPem) throws IOException {
      tls().keyManager(Pem.certificates(chainPem), Pem.privateKey(keyPem));
      return this;
    }

    /**
     * Sets whether calls take turns over all the addresses of the host's name, or use the first
     * that answers. The default is true on the desktop, and false on Android, where each connection
     * costs battery.
     */
    public Builder balance(boolean balance) {
      this.balance = balance;
      return this;
    }

    /** Sets how long a call waits for a connection and its handshake. The default is 10 seconds. */
    public Builder connectTimeout(long timeout, TimeUnit unit) {
      connectTimeout = Timeout.of(timeout, unit);
      return this;
    }

    /**
     * Sets how often a call is tried while the server is unavailable. The default is 5, and 1 turns
     * retries off. A stateful module's call is never sent twice.
     */
    public Builder maxAttempts(int attempts) {
      maxAttempts = positive("maxAttempts", attempts);
      return this;
    }

    /** Sets the largest request or reply, in bytes. The default is the server's, 128 MiB. */
    public Builder maxMessageSize(int bytes) {
      maxMessageSize = positive("maxMessageSize", bytes);
      return this;
    }

    /**
     * Makes the client. It doesn't block, and doesn't connect yet.
     *
     * @throws IllegalArgumentException if a certificate or key can't be read
     */
    public Client build() {
      if (tokenSource != null && !endpoint.isTls && !endpoint.isLoopback()) {
        Log.write(Logger.Level.WARNING, "the token for " + endpoint + " travels unencrypted");
      }
      return new Client(connect(channel()), null);
    }

    private ManagedChannelBuilder<?> channel() {
      Transport transport = transport();
      ChannelCredentials credentials =
          !endpoint.isTls
              ? InsecureChannelCredentials.create()
              : tls == null ? TlsChannelCredentials.create() : tls.build();
      boolean balances = balance == null ? transport.balancesByDefault() : balance;
      return transport
          .channelTo(endpoint.target(), credentials)
          .defaultLoadBalancingPolicy(balances ? "round_robin" : "pick_first")
          // DNS could otherwise bring retry rules of its own.
          .disableServiceConfigLookUp()
          .executor(Futures.WORKERS)
          .maxInboundMessageSize(maxMessageSize)
          .maxInboundMetadataSize(MAX_HEADER_BYTES)
          .userAgent("pteron-jvm");
    }

    private Connection connect(ManagedChannelBuilder<?> channel) {
      return new Connection(
          endpoint.toString(),
          channel.build(),
          new Tokens(tokenSource),
          maxAttempts,
          connectTimeout,
          maxMessageSize);
    }

    private TlsChannelCredentials.Builder tls() {
      if (!endpoint.isTls) {
        throw new IllegalStateException("certificates need an https:// URL, not " + endpoint);
      }
      if (tls == null) {
        tls = TlsChannelCredentials.newBuilder();
      }
      return tls;
    }

    private static Transport transport() {
      Iterator<Transport> found =
          ServiceLoader.load(Transport.class, Transport.class.getClassLoader()).iterator();
      if (!found.hasNext()) {
        throw new IllegalStateException(
            "pteron-api has no transport; depend on dev.pteron:pteron-desktop or"
                + " dev.pteron:pteron-android");
      }
      return found.next();
    }

    private static int positive(String setting, int value) {
      if (value <= 0) {
        throw new IllegalArgumentException(setting + " must be above 0, not " + value);
      }
      return value;
    }
  }
}
