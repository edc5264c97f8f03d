package dev.pteron;

import org.jspecify.annotations.Nullable;

/**
 * A failed call, with the server's own message where there is one. The failures that callers most
 * often handle have subclasses.
 */
public class PteronException extends RuntimeException {
  private static final long serialVersionUID = 1;

  /** Why a call failed. A later release may add more, so give a switch a default. */
  public enum Reason {
    /** A wrong count, type, shape or value. */
    INVALID_INPUT,
    /** The prompt doesn't fit in what is left of the model's context. */
    PROMPT_TOO_LONG,
    /** The model is not a language model, or its tokenizer is missing. */
    NOT_A_TEXT_MODEL,
    /** There is no such model, or no such version of it. */
    MODEL_NOT_FOUND,
    /** The model has no such method. */
    METHOD_NOT_FOUND,
    /** The server has no such device. */
    DEVICE_NOT_FOUND,
    /** The model's file is damaged, or its weights are missing. */
    DAMAGED_MODEL,
    /** An operator, a delegate or a feature is lacking. */
    UNSUPPORTED,
    /** The model's queue is full, or too long for the call's timeout. */
    QUEUE_FULL,
    /** A device's memory cap, or another limit on what it compiles and runs, is in the way. */
    DEVICE_LIMIT,
    /** The request or its reply is past the client's or the server's limit. */
    MESSAGE_TOO_LARGE,
    /** The call's timeout passed. */
    DEADLINE_EXCEEDED,
    /** The module's state is gone. */
    SESSION_LOST,
    /** The server has as many sessions as it allows. */
    TOO_MANY_SESSIONS,
    /** The caller is past its rate limit. */
    RATE_LIMITED,
    /** The server as a whole has all the requests that it can hold. */
    SERVER_BUSY,
    /** The server can't be reached or is stopping, or a device or the repository is down. */
    UNAVAILABLE,
    /** The TLS handshake failed, as with a certificate that isn't trusted. */
    TLS,
    /** The token is missing or not accepted, or its source failed. */
    UNAUTHENTICATED,
    /** The token doesn't permit the call. */
    PERMISSION_DENIED,
    /** The module or client was closed during the call, or the thread was interrupted. */
    CANCELLED,
    /** A bug in the server. */
    INTERNAL,
    /** Anything else. A later release may give it a reason of its own. */
    OTHER
  }

  /** Why the call failed. */
  private final Reason reason;

  PteronException(Reason reason, String message, @Nullable Throwable cause) {
    super(message, cause);
    this.reason = reason;
  }

  /** Returns why the call failed, for programs. The message is for people, and may change. */
  public final Reason getReason() {
    return reason;
  }

  static PteronException of(Reason reason, String message) {
    return of(reason, message, null);
  }

  static PteronException of(Reason reason, String message, @Nullable Throwable cause) {
    switch (reason) {
      case INVALID_INPUT:
      case PROMPT_TOO_LONG:
        return new InvalidInputException(reason, message, cause);
      case MODEL_NOT_FOUND:
      case METHOD_NOT_FOUND:
      case DEVICE_NOT_FOUND:
        return new NotFoundException(reason, message, cause);
      case UNAVAILABLE:
      case QUEUE_FULL:
      case TOO_MANY_SESSIONS:
      case RATE_LIMITED:
      case SERVER_BUSY:
        return new UnavailableException(reason, message, cause);
      case DEADLINE_EXCEEDED:
        return new DeadlineExceededException(reason, message, cause);
      case SESSION_LOST:
        return new SessionLostException(reason, message, cause);
      case UNAUTHENTICATED:
      case PERMISSION_DENIED:
        return new AuthException(reason, message, cause);
      default:
        return new PteronException(reason, message, cause);
    }
  }

  /** The same failure, with this thread's stack. */
  final PteronException rethrown() {
    return of(reason, String.valueOf(getMessage()), getCause());
  }
}
