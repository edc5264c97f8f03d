package dev.pteron;

import java.io.File;

/** A model's URL or file, with a client of its own, which the caller must close. */
final class Location {
  final Client client;
  final String model;

  Location(String location) {
    if (location.contains("://")) {
      Endpoint endpoint = Endpoint.ofModel(location);
      client = new Client.Builder(endpoint).build();
      model = endpoint.model;
    } else {
      LocalServers.checkFile(new File(location));
      client = Client.startLocal(location);
      model = LocalServers.modelName(new File(location));
    }
  }
}
