package dev.pteron;

import com.google.common.base.Throwables;
import com.google.protobuf.InvalidProtocolBufferException;
import dev.pteron.PteronException.Reason;
import dev.pteron.internal.proto.CallError;
import dev.pteron.internal.proto.ErrorDetail;
import dev.pteron.internal.proto.ErrorReason;
import io.grpc.Metadata;
import io.grpc.Status;
import java.io.IOException;
import java.security.cert.CertificateException;
import java.util.regex.Pattern;
import javax.net.ssl.SSLException;
import javax.net.ssl.SSLHandshakeException;
import javax.net.ssl.SSLPeerUnverifiedException;
import org.jspecify.annotations.Nullable;

/** Turns what gRPC reports into exceptions. */
final class Failures {
  static final Metadata.Key<byte[]> DETAIL =
      Metadata.Key.of("pteron-error-bin", Metadata.BINARY_BYTE_MARSHALLER);

  /** How Netty and the JDK say that the other side speaks no TLS. */
  private static final Pattern NOT_TLS =
      Pattern.compile("not an SSL/TLS record|unrecognized SSL message");

  private Failures() {}

  static PteronException fromStatus(String server, Status status, Metadata trailers) {
    String message =
        status.getDescription() == null ? status.getCode().name() : status.getDescription();
    Reason given = fromDetail(detail(trailers));
    if (given != null) {
      return PteronException.of(given, message);
    }

    // Only a status that was made on this side has a cause.
    Throwable cause = status.getCause();
    Reason reason = fromCode(status.getCode());
    if (cause != null) {
      Throwable root = Throwables.getRootCause(cause);
      if (isTlsFault(cause)) {
        reason = Reason.TLS;
      } else if (isConnectionFault(root) || message.equals("http2 exception")) {
        reason = Reason.UNAVAILABLE;
      }
      message = root.getMessage() == null ? message : root.getMessage();
    }

    if (reason == Reason.TLS) {
      message = "TLS with " + server + " failed: " + message;
    } else if (reason == Reason.UNAVAILABLE) {
      message = "cannot reach " + server + ": " + message;
    } else if (message.contains("gRPC message exceeds maximum size")) {
      reason = Reason.MESSAGE_TOO_LARGE;
      message = "the reply is too large; raise the client's maxMessageSize (" + message + ")";
    }
    return PteronException.of(reason, message, cause);
  }

  /** Whether the two sides disagree. A connection that breaks mid-handshake is just an outage. */
  private static boolean isTlsFault(Throwable cause) {
    Throwable root = Throwables.getRootCause(cause);
    if (isConnectionFault(root) && !(root instanceof SSLException)) {
      return false;
    }
    for (Throwable link : Throwables.getCausalChain(cause)) {
      if (link instanceof SSLHandshakeException
          || link instanceof SSLPeerUnverifiedException
          || link instanceof CertificateException
          || NOT_TLS.matcher(String.valueOf(link.getMessage())).find()) {
        return true;
      }
    }
    return false;
  }

  private static boolean isConnectionFault(Throwable root) {
    return root instanceof IOException && !(root instanceof InvalidProtocolBufferException);
  }

  static PteronException fromCall(CallError error) {
    Reason given = fromDetail(error.getDetail().getReason());
    Status.Code code = Status.fromCodeValue(error.getCode()).getCode();
    return PteronException.of(given != null ? given : fromCode(code), error.getMessage());
  }

  static PteronException timedOut() {
    return PteronException.of(Reason.DEADLINE_EXCEEDED, "no reply came within the call's timeout");
  }

  static PteronException moduleClosed() {
    return PteronException.of(Reason.CANCELLED, "the module was closed");
  }

  static PteronException interrupted(@Nullable Throwable cause) {
    return PteronException.of(Reason.CANCELLED, "the thread was interrupted", cause);
  }

  static PteronException sessionLost(String why, @Nullable Throwable cause) {
    return PteronException.of(
        Reason.SESSION_LOST, "the session has ended and its state is gone: " + why, cause);
  }

  static PteronException unreadableReply() {
    return PteronException.of(
        Reason.OTHER,
        "the reply holds a value that this client can't read; it may need an upgrade");
  }

  private static ErrorReason detail(Metadata trailers) {
    byte[] bytes = trailers.get(DETAIL);
    try {
      return bytes == null ? ErrorReason.UNRECOGNIZED : ErrorDetail.parseFrom(bytes).getReason();
    } catch (InvalidProtocolBufferException e) {
      return ErrorReason.UNRECOGNIZED;
    }
  }

  /** Null where only the status code can tell. */
  private static @Nullable Reason fromDetail(ErrorReason reason) {
    switch (reason) {
      case ERROR_REASON_INVALID_INPUT:
        return Reason.INVALID_INPUT;
      case ERROR_REASON_PROMPT_TOO_LONG:
        return Reason.PROMPT_TOO_LONG;
      case ERROR_REASON_NOT_A_TEXT_MODEL:
        return Reason.NOT_A_TEXT_MODEL;
      case ERROR_REASON_MODEL_NOT_FOUND:
        return Reason.MODEL_NOT_FOUND;
      case ERROR_REASON_METHOD_NOT_FOUND:
        return Reason.METHOD_NOT_FOUND;
      case ERROR_REASON_DEVICE_NOT_FOUND:
        return Reason.DEVICE_NOT_FOUND;
      case ERROR_REASON_DAMAGED_MODEL:
        return Reason.DAMAGED_MODEL;
      case ERROR_REASON_UNSUPPORTED:
        return Reason.UNSUPPORTED;
      case ERROR_REASON_QUEUE_FULL:
        return Reason.QUEUE_FULL;
      case ERROR_REASON_DEVICE_LIMIT:
        return Reason.DEVICE_LIMIT;
      case ERROR_REASON_MESSAGE_TOO_LARGE:
        return Reason.MESSAGE_TOO_LARGE;
      case ERROR_REASON_DEADLINE_EXCEEDED:
        return Reason.DEADLINE_EXCEEDED;
      case ERROR_REASON_INTERNAL:
        return Reason.INTERNAL;
      case ERROR_REASON_SESSION_LOST:
        return Reason.SESSION_LOST;
      case ERROR_REASON_TOO_MANY_SESSIONS:
        return Reason.TOO_MANY_SESSIONS;
      case ERROR_REASON_UNAUTHENTICATED:
        return Reason.UNAUTHENTICATED;
      case ERROR_REASON_PERMISSION_DENIED:
        return Reason.PERMISSION_DENIED;
      case ERROR_REASON_RATE_LIMITED:
        return Reason.RATE_LIMITED;
      case ERROR_REASON_SERVER_BUSY:
        return Reason.SERVER_BUSY;
      case ERROR_REASON_DEVICE_LOST:
      case ERROR_REASON_REPOSITORY_UNAVAILABLE:
      case ERROR_REASON_DRAINING:
        return Reason.UNAVAILABLE;
      default:
        return null;
    }
  }

  private static Reason fromCode(Status.Code code) {
    switch (code) {
      case INVALID_ARGUMENT:
        return Reason.INVALID_INPUT;
      case UNIMPLEMENTED:
        return Reason.UNSUPPORTED;
      case DEADLINE_EXCEEDED:
        return Reason.DEADLINE_EXCEEDED;
      case UNAVAILABLE:
        return Reason.UNAVAILABLE;
      case UNAUTHENTICATED:
        return Reason.UNAUTHENTICATED;
      case PERMISSION_DENIED:
        return Reason.PERMISSION_DENIED;
      default:
        return Reason.OTHER;
    }
  }
}
